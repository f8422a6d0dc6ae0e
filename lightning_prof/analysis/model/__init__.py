"""The time of the model and its optimiser, and the settings that slow them."""
