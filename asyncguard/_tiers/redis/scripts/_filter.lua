-- The header and the positions are those of _pure/bloom.py.
local HEADER_BYTES, MEMBERS_BIT = 80, 192

local function read_header(bitmap)
  local raw = redis.pcall('GETRANGE', bitmap, 0, HEADER_BYTES - 1)
  if raw == '' then return nil, 'missing' end
  if type(raw) ~= 'string' or #raw < HEADER_BYTES or raw:sub(1, 4) ~= 'AGB1' then return nil, 'unreadable' end
  local header = {raw = raw}
  header.hashes, header.bits, header.capacity, header.members, header.built_ms, header.run_id =
    struct.unpack('>I4I8I8I8I8c40', raw, 5)
  local size = HEADER_BYTES + math.ceil(header.bits / 8)
  if header.bits == 0 or header.hashes > 64 or redis.call('STRLEN', bitmap) ~= size then return nil, 'unreadable' end
  return header
end

local function whole_header(bitmap, run_id)
  local header, reason = read_header(bitmap)
  if header and header.run_id ~= run_id then return nil, 'built on another server' end
  return header, reason
end

local function first_position(header, digests, at)
  local a, b = struct.unpack('<I6xxI6', digests, at)
  return a % header.bits, b % header.bits
end

local function set_members(bitmap, header, digests, from)
  local new = 0
  for at = from, #digests - 15, 16 do
    local position, step = first_position(header, digests, at)
    local was_set = 1
    for i = 0, header.hashes - 1 do
      was_set = was_set * redis.call('SETBIT', bitmap, string.format('%d', position + HEADER_BYTES * 8), '1')
      position = (position + step + i) % header.bits
    end
    new = new + 1 - was_set
  end
  if new > 0 then redis.call('BITFIELD', bitmap, 'INCRBY', 'i64', MEMBERS_BIT, new) end
end

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end
