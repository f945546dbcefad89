"""From torch.export programs to typed graphs. The only package that imports torch."""
