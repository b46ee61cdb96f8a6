-- Sets the members' bits if there is a bitmap, and journals them for the next build.
-- KEYS: bitmap, journal, builder
-- ARGV: digests
-- USES: filters/_filter, filters/_filter_writes
local function add()
  local header, now = read_header(bitmap), now_ms()
  if header then set_members(bitmap, header, digests, 1) end
  append(journal, now, digests)
  if (call('GET', builder) or 'paused') == 'paused' then trim(journal, now, 3) end
end

call('PERSIST', bitmap) -- a write that lets a script go on writing to a full server
if not pcall(add) then call('UNLINK', bitmap, journal, builder) end
return 1
