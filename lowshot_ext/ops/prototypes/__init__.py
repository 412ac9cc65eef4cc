"""Class prototypes, and distances, softmax, loss and top-k against them."""
