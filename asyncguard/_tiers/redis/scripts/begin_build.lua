-- Takes the builder's lock if a build is due, and marks the journal so that its loss is noticed.
-- Returns {0, ms to wait} or {1, index of the mark, members of the former filter}.
-- KEYS: bitmap, journal, builder, staging
-- ARGV: token, lock_ms, most_age_ms, least_bits
-- GETS: run_id
-- USES: _filter
local header = whole_header(bitmap, run_id)
if header and header.bits >= tonumber(least_bits) and header.members <= header.capacity then
  local left = header.built_ms + most_age_ms - now_ms()
  if left > 0 and most_age_ms ~= '0' then return {0, left} end
end
if not redis.call('SET', builder, token .. run_id, 'NX', 'PX', lock_ms) then
  local holder = redis.call('GET', builder)
  -- A pause after a failed source holds up only the builds that nobody asked for.
  if holder:sub(17) == run_id or (holder == 'paused' and most_age_ms ~= '0') then return {0, -1} end
  redis.call('SET', builder, token .. run_id, 'PX', lock_ms)
end
redis.call('UNLINK', staging)
local length = redis.call('RPUSH', journal, struct.pack('>I8', now_ms()) .. token:sub(2))
redis.call('PEXPIRE', journal, 120000)
header = read_header(bitmap)
return {1, length - 1, header and header.members or 0}
