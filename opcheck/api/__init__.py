"""The public functions. Importing them does not import torch, which takes seconds."""
