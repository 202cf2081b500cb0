"""All that knows transformers: the site table, spans, capture and hooks."""
