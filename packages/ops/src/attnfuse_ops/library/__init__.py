"""All that torch is told: schemas, fakes, autograd, derivatives, vmap, DTensor and FLOPs."""
