"""The formats that `whyserve import` reads, one `Source` each."""
