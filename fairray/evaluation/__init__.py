"""Tasks and decision rules; group metrics with intervals and noise floors; the verdict on a gap."""
