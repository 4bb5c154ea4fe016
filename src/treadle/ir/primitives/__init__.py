"""The primitives, each declared once: types, reference, derivative rule."""
