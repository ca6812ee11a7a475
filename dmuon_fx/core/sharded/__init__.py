"""What a plan needs beyond one rank: owners, rounds of exchange, and the sums that ranks share."""
