-- KEYS: entry, lock, fence
-- ARGV: settle_ms
-- GETS: token
-- USES: invalidations/_invalidate
redis.call('UNLINK', entry, lock, fence)
settle(fence, settle_ms, token)
return 1
