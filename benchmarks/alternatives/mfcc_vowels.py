"""Baselines for the vowel models: an SVM and an LDA on MFCCs and duration.

The script reads a manifest from `describe hillenbrand --csv`, and tests on the children.
"""

import argparse
import csv
import json
from pathlib import Path

import librosa
import numpy as np
import soundfile
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

TEST_GROUP = "children"
CLASSIFIERS = {"SVM": make_pipeline(StandardScaler(), SVC()), "LDA": LinearDiscriminantAnalysis()}


def extract_features(row: dict[str, str]) -> np.ndarray:
    """Return 12 MFCCs at each of 20, 50 and 80% of the vowel, and its log duration."""
    samples, rate = soundfile.read(row["path"], dtype="float32")
    vowel = samples[round(float(row["start"]) * rate) : round(float(row["end"]) * rate)]
    mfcc = librosa.feature.mfcc(y=vowel, sr=rate, n_mfcc=13, n_fft=512, hop_length=160, n_mels=40)
    frames = (np.array([0.2, 0.5, 0.8]) * mfcc.shape[1]).astype(int)
    return np.append(mfcc[1:, frames], np.log(len(vowel) / rate))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("output_path", type=Path, help="the JSON file for the accuracies")
    parser.add_argument("--train-on", nargs="+", required=True)
    parser.add_argument("--classifiers", nargs="+", default=CLASSIFIERS)
    parser.add_argument("--test-only", action="store_true", help="do not score the training data")
    arguments = parser.parse_args()
    selected_groups = [*arguments.train_on, TEST_GROUP]
    with arguments.manifest.open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["group"] in selected_groups]
    features = np.stack([extract_features(row) for row in rows])
    labels, speakers, groups = (
        np.array([row[column] for row in rows]) for column in ("label", "speaker", "group")
    )
    is_test = groups == TEST_GROUP
    train_features, train_labels = features[~is_test], labels[~is_test]
    accuracies = {}
    for name in arguments.classifiers:
        model = CLASSIFIERS[name].fit(train_features, train_labels)
        accuracies[name] = [model.score(features[is_test], labels[is_test])]
        if not arguments.test_only:
            folds = {"groups": speakers[~is_test], "cv": LeaveOneGroupOut()}
            predictions = cross_val_predict(model, train_features, train_labels, **folds)
            accuracies[name].append(np.mean(predictions == train_labels))
    arguments.output_path.write_text(json.dumps(accuracies), encoding="utf-8")


if __name__ == "__main__":
    main()
