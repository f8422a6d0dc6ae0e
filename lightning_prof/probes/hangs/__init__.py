"""Where a rank is when it stalls, hangs or fails."""
