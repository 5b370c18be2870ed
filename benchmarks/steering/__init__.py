"""Whether a steered radius does harm, and how much of tuned SAM's gain it keeps."""
