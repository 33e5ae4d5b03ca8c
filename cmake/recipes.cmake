# Writes generated/shipped_recipes.h, so that the binary carries recipes/*.toml.
file(GLOB recipe_files CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/recipes/*.toml")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${recipe_files})
set(recipes "")
foreach(path IN LISTS recipe_files)
  cmake_path(GET path STEM name)
  file(READ "${path}" text)
  string(APPEND recipes "    {\"${name}\", R\"recipe(${text})recipe\"},\n")
endforeach()
file(CONFIGURE OUTPUT "${CMAKE_BINARY_DIR}/generated/shipped_recipes.h" @ONLY CONTENT [[
#pragma once
#include <array>
#include <string_view>

struct ShippedRecipe {
  std::string_view name;
  std::string_view text;
};

inline constexpr auto kShippedRecipes = std::to_array<ShippedRecipe>({
@recipes@});
]])
set_source_files_properties(src/tune/recipe.cpp PROPERTIES
  INCLUDE_DIRECTORIES "${CMAKE_BINARY_DIR}/generated")
