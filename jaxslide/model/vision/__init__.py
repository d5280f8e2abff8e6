"""Images: the SigLIP tower, the projector, and where their output goes in a prompt."""
