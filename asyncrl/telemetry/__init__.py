"""What a run says about itself: events, status, rates, history and TensorBoard files."""
