"""Which steps of a model treat each token alone, and where attention mixes them.

If attention is the only step that mixes tokens, a model can run on any subset of them. This package
only describes a model. Each use of it decides what it accepts.
"""
