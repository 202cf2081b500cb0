"""An inspection as terminal text, and as a page with pictures."""
