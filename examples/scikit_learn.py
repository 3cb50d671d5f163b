"""Cross-validate a scikit-learn classifier on the features of a store, grouped by cardholder.

python examples/scikit_learn.py STORE
"""

import sys

from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GroupKFold, cross_val_predict

import patchid

store = patchid.load_store(sys.argv[1])
arrays = store.to_arrays()
scores = cross_val_predict(
    LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.3),
    arrays.features,
    arrays.attack,
    groups=arrays.cardholder,
    cv=GroupKFold(3),
    method="predict_proba",
)[:, 1]
rates = patchid.evaluate(arrays.attack, scores, photo=arrays.photo, cardholder=arrays.cardholder)
lower, upper = rates.document.eer_interval
print(f"Patch EER {rates.patch.eer:.1%}", "(synthetic)" if store.synthetic else "")
print(f"Document EER {rates.document.eer:.1%} ({lower:.1%} to {upper:.1%})")
