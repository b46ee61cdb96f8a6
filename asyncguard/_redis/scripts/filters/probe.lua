-- Returns the header and a byte for each digest, 0 if it is absent; or why the filter is not whole.
-- KEYS: bitmap
-- ARGV: digests
-- GETS: run_id
-- USES: filters/_filter
local header, reason = read_header(bitmap)
if not header then return reason end
if header.run_id ~= run_id then return 'built on another server' end
local verdicts, bits, hashes = {}, header.bits, header.hashes
for n = 1, #digests / 16 do
  local position, step, growth = unpack_struct(DIGEST, digests, n * 16 - 15)
  local verdict = 1
  for _ = 1, hashes do
    verdict = call('GETBIT', bitmap, format('%d', position % bits + HEADER_BITS))
    if verdict == 0 then break end
    position, step = position + step, step + growth
  end
  verdicts[n] = verdict
end
return {header.raw, string.char(unpack(verdicts))}
