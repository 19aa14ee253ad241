"""The HDC network in plain torch. Equation numbers are those of the HDC paper.

Shapes: B expressions, I images, T tokens, N language queries, P pixels of a level, K count
categories, Q instance queries or object proposals. Feature maps are channels-last: (B, H, W, C).
"""
