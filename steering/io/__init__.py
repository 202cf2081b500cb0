"""Users' files in, and whole files out. Nothing here needs torch."""
