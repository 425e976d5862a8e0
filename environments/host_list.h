#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/variables.h"

namespace cgx::environments {

// "node1" for "node1.example.org".
std::string_view short_name(std::string_view host);

// Expands Slurm's syntax, as in "rack[1-2]-n[08-09,12],login", and keeps the order. Commas or blanks separate
// the names. Throws a Refusal that calls the list `name` if it is malformed or absurdly long.
std::vector<std::string> expand_host_list(std::string_view name, std::string_view text);

// The distinct hosts of a list with one plain name per slot. Throws a Refusal for a word that is no name.
std::vector<std::string> listed_hosts(std::string_view name, const std::vector<std::string>& words);

// The distinct hosts of a host file, be it a scheduler's or one that was written for an MPI launcher: that
// may have comments, and lines such as "node1 slots=2" or "node1:2". Throws a Refusal as `listed_hosts` does.
std::vector<std::string> hosts_in_file(std::string_view name, std::string_view text);

// Those of the file that the variable `name` gives, or none if it is unset. A Refusal names the file.
std::vector<std::string> read_host_file(const Variables& variables, std::string_view name);

// Keeps the first mention of each host.
std::vector<std::string> distinct(const std::vector<std::string>& hosts);

}  // namespace cgx::environments
