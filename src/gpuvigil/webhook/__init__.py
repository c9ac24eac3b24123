"""The admission webhook, which adds the gate, the probes and tolerations to the operator's pods."""
