"""What every op uses: argument checks, casts, derivatives and post-ops."""
