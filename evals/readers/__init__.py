"""From data files and the Hub to checked records."""
