"""One engine on several devices. Its process is rank 0, which has the logits. Each other rank is a process too."""
