-- One step of a build. Returns -1 if the lock, the journal or the staging key was lost.
--   renew:   keeps them alive
--   upload:  writes data at the offset `at` of the staging key
--   install: replays the journal from index `at`, and returns the next; at its end renames, and returns 0
--   abort:   releases the lock, or keeps it as a pause of `at` milliseconds
-- KEYS: bitmap, journal, builder, staging
-- ARGV: token, lock_ms, mark_index, step, at, data
-- GETS: run_id
-- USES: _filter
if redis.call('GET', builder) ~= token .. run_id then return -1 end
if step == 'abort' then
  redis.call('UNLINK', builder, staging)
  if at ~= '0' then redis.call('SET', builder, 'paused', 'PX', at) end
  return 0
end
if (redis.call('LINDEX', journal, mark_index) or ''):sub(9) ~= token:sub(2) then return -1 end
at = tonumber(at)
if step == 'upload' then
  -- Before the writes below, after which a full server would take it.
  if redis.call('STRLEN', staging) ~= at then return -1 end
  redis.call('APPEND', staging, data)
end
redis.call('PEXPIRE', builder, lock_ms)
redis.call('PEXPIRE', staging, lock_ms)
redis.call('PEXPIRE', journal, 120000)
if step ~= 'install' then return 0 end

local header = read_header(staging)
if not header then return -1 end
local work = 0
for _, additions in ipairs(redis.call('LRANGE', journal, at, at + 299)) do
  if work > 2000 then break end
  set_members(staging, header, additions, 9)
  work, at = work + #additions / 16 * (header.hashes + 1), at + 1
end
if at < redis.call('LLEN', journal) then return at end
redis.call('SETRANGE', staging, 32, struct.pack('>I8', now_ms()) .. run_id)
redis.call('UNLINK', bitmap, builder)
redis.call('RENAME', staging, bitmap)
redis.call('PERSIST', bitmap)
return 0
