"""The ways in: `attention`, its weights, the drop-ins and activation."""
