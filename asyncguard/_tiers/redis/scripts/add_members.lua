-- Sets the members' bits if there is a bitmap, and journals them for the next build.
-- The journal keeps a minute even with no builder: a scan misses a row that is not committed yet.
-- KEYS: bitmap, journal, builder
-- ARGV: digests
-- USES: _filter
local function add()
  local header = read_header(bitmap)
  if header then set_members(bitmap, header, digests, 1) end
  local now = now_ms()
  redis.call('RPUSH', journal, struct.pack('>I8', now) .. digests)
  redis.call('PEXPIRE', journal, 120000)
  if redis.call('EXISTS', builder) == 1 then return end
  for _ = 1, 3 do
    if struct.unpack('>I8', redis.call('LINDEX', journal, 0)) > now - 60000 then return end
    redis.call('LPOP', journal)
  end
end

redis.call('PERSIST', bitmap) -- a write that lets a script go on writing to a full server
if not pcall(add) then redis.call('UNLINK', bitmap, journal, builder) end
return 1
