"""Results as terminal text, JSON, JUnit XML, Markdown and HTML."""
