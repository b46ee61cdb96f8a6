-- The first key is the sum, and the others are families. The argument is the number to add.
-- USES: invalidations/_invalidate
redis.call('UNLINK', unpack(KEYS, 2))
add_to_sum(KEYS[1], ARGV[1])
return {1}
