# The spectral envelope on a log-frequency axis, Gaussian classes, and a prior from the pitch.
name: gaussian
block: 114  # bands, each 2.5% above the previous one
shapes: 14  # DCT coefficients over frequency
movements: 4  # DCT coefficients over time
pitch_spread: 0.045  # scale of the prior on the position, in log frequency
evidence: 0.5  # weight of the log density against the prior
revoice_at: [170, 215, 260]  # pitches of the augmented training tokens, in Hz
rounds: 1  # re-estimations of the training tokens' positions
