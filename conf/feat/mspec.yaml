# Log energies of mel bands, with first and second deltas.
name: mspec
