"""The attention of real models, in training, inference and serving, beside every peer that is installed."""
