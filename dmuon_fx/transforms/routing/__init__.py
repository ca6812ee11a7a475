"""The rules behind `muon_labels` and `labels_from`."""
