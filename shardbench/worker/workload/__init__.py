"""The work that every backend is given: the model, its weights, its batches and its optimizer."""
