def suspects(function, port): return []
