"""The claims about Prism-Δ and CCS as checks that run against any port."""
