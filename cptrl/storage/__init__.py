"""cptrl's own files: run directories, saved agents, preferences and format migrations."""
