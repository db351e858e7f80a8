# The DCT of mspec's bands, all coefficients kept, with first and second deltas.
name: mfcc
