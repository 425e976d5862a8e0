#pragma once

// The few calls on a rescue_dir. None throws, as another rank may remove any file at any time.

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace cgx::strategy {

inline bool is_there(const std::filesystem::path& file) {
  std::error_code ignored;
  return std::filesystem::exists(file, ignored);
}

// Opens the file anew, which makes NFS look again.
inline std::string text_of(const std::filesystem::path& file) {
  std::ostringstream text;
  text << std::ifstream(file).rdbuf();
  return text.str();
}

// Returns false, with errno set, if it cannot.
inline bool write_text(const std::filesystem::path& file, const std::string& text) {
  return static_cast<bool>(std::ofstream(file) << text << std::flush);
}

inline std::vector<std::string> names_in(const std::filesystem::path& directory) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator each(directory, error), end; each != end; each.increment(error))
    names.push_back(each->path().filename());
  return names;
}

inline void clear_away(const std::filesystem::path& path) {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

}  // namespace cgx::strategy
