-- invalidate_key.lua and change_families.lua in one, where keys of any slots may share a script.
-- The keys are the entry, its lock, fence and families, and the sum. Then come settle_ms, a token and the number.
-- USES: invalidations/_invalidate
redis.call('UNLINK', unpack(KEYS, 1, #KEYS - 1))
settle(KEYS[3], ARGV[1], ARGV[2])
add_to_sum(KEYS[#KEYS], ARGV[3])
return 1
