"""Traffic: what is asked, when, and how a client sends it. The same for both back ends."""
