"""Networks, and the model directory that stores them."""
