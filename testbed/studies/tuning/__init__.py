"""`testbed tune`: the settings that serve a load best, confirmed on requests that the search never saw."""
