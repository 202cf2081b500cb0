"""Is an artifact sound?"""
