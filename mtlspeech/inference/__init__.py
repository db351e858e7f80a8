"""Running a trained model on recordings: prediction, evaluation and export."""
