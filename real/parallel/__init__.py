"""One engine on several devices. Its own process is rank 0, and has the logits. Each other rank is a process too."""
