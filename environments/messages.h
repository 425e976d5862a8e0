#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "environments/layout.h"

namespace cgx::environments {

// What the roll call keeps in the store: lines of printable fields, which tabs separate. Anybody who can
// reach the port can write there, so the decoders check every field and throw a Refusal.

// Encoded members can be concatenated.
std::string encode(const Member& member);
std::vector<Member> decode_members(std::string_view bytes);

// A verdict is a layout or a refusal, which decoding throws.
std::string encode(const Layout& layout);
std::string encode_refusal(std::string_view message);
Layout decode_verdict(std::string_view bytes);

}  // namespace cgx::environments
