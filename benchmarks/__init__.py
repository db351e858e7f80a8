"""Speed, memory and accuracy compared with baselines. Timings need an idle machine."""
