"""Reading saved weights and binding them to layers."""
