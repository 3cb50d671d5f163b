"""What a deployed site enforces: policy, ledger and audit log. It needs no pixels or torch."""
